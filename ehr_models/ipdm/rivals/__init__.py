"""The IPDM paper's further baselines. Each takes its settings from a search."""
