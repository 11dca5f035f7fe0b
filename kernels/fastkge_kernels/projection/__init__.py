"""A linear layer, dropout, batch norm and ReLU."""
