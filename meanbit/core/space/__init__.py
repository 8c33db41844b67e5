"""The Space: all that writer and reader must share, and how it is fitted and stored."""
