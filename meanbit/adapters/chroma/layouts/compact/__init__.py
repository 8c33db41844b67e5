"""The compact layout: codes in RAM, kept equal to the records in Chroma."""
