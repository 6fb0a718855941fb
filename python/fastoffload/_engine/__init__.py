"""The glue between torch and the C core. It does not import transformers."""
