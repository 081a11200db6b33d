"""A table of texts with their embeddings and metadata: all of the LangChain store that needs no LangChain."""
