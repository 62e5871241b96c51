"""Moments, quantiles and normalisation. This package knows arrays, not stores."""

from replaystore.stats.affine import Affine
from replaystore.stats.features import feature_shape
from replaystore.stats.moments import Moments
from replaystore.stats.normalizer import Normalizer
from replaystore.stats.quantiles import quantiles_of, sample_rows
from replaystore.stats.summary import FieldStats, Stats

__all__ = ["Affine", "FieldStats", "Moments", "Normalizer", "Stats", "feature_shape", "quantiles_of", "sample_rows"]
