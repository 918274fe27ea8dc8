"""Records what happens: the events, and the origin of each large tensor."""
