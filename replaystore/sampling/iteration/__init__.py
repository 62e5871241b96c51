"""From positions in an order to a stream of batches."""
