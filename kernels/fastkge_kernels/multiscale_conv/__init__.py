"""Splicing, batch norm, convolutions of several sizes, batch norm, ReLU and dropout."""
