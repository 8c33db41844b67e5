"""The things that can hold an upgraded index's vectors, besides `meanbit.Index`."""
