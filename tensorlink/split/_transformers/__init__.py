"""What is particular to Hugging Face's transformers."""
