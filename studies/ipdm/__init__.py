"""IPDM's data flags, report sections, serving and experiments."""
