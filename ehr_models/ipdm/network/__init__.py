"""IPDM's network: experts, and the gate that mixes them."""
