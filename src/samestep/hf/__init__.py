"""Hugging Face models and PEFT adapters, in and out."""
