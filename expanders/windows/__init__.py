"""Sliding windows: pooling, its gradient and convolution, and the halos that they exchange."""
