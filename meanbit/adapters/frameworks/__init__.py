"""What the LangChain and LlamaIndex stores share."""
