"""Reading FAISS's own indexes."""
