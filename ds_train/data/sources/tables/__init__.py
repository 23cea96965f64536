"""Parquet, JSON and CSV files, and Hugging Face datasets."""
