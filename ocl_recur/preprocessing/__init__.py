"""Encoding and scaling of user inputs: numbers, categories, text, dates, tensors and labels."""
