"""Finding and reading CSV and Parquet files."""
