"""Moments, quantiles and normalisation. This package works on arrays, and does not read stores."""

from replaystore.stats.affine import Affine
from replaystore.stats.features import feature_shape
from replaystore.stats.moments import Moments
from replaystore.stats.normalizer import Normalizer
from replaystore.stats.quantiles import quantiles_of
from replaystore.stats.summary import FieldStats, Stats

__all__ = ["Affine", "FieldStats", "Moments", "Normalizer", "Stats", "feature_shape", "quantiles_of"]
