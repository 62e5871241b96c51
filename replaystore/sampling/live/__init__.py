"""Sampling a recorder's open episodes together with the stored ones. No batch is made before it is asked for."""
