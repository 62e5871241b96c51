"""The pairs of features that cannot be combined, each with the reason that its error gives."""

from replaystore.errors import InvalidValueError

_PRIORITIES_CHANGE = "priorities change after every batch, and "
_ITEMS_CHANGE = "its items change with every step, and "
_CONTIGUOUS = "a relabelled window is one unbroken run of steps; "
_MANY_EPISODES = "a goal belongs to one episode, and a sequence goes through several. Use Windows"

REFUSED = {
    ("Prioritized", "loader workers"): _PRIORITIES_CHANGE + "workers would never see that. Use num_workers=0",
    ("Prioritized", "epoch"): "an epoch gives each item once, whatever its priority. Use the inner sampler's epoch",
    ("Prioritized", "shuffle"): _PRIORITIES_CHANGE
    + 'they alone decide the order. Leave out shuffle="blocks" and shuffle=False',
    ("Prioritized", "indexing"): "whoever chooses the indices ignores the priorities. Use sample, or rs.torch.loader",
    ("Prioritized", "Mix"): "priorities belong to the items of one sampler. Draw from each, and join the batches",
    ("A live sampler", "epoch"): _ITEMS_CHANGE + "an epoch needs fixed ones. Use a sampler of writer.dataset()",
    ("A live sampler", "shuffle"): _ITEMS_CHANGE
    + 'so have no lasting order. Leave out shuffle="blocks" and shuffle=False',
    ("A live sampler", "loader workers"): _ITEMS_CHANGE + "workers would never see that. Use num_workers=0",
    ("Mix", "epoch"): "its sources run out at different times. Use batches, or each sampler's own epoch",
    ("Mix", "take"): "its items have no common numbering. Use each sampler's own take",
    ("Mix", "indexing"): "its items have no common numbering. Use rs.torch.loader, or index each sampler",
    ("Mix", "unlike batches"): (
        "the rows of a batch must have the same keys and shapes. Give every sampler the same options, and use fields= "
        "to read only the fields that the stores have in common. rs.pad_features gives vectors one size"
    ),
    ("Mix", "different dtypes"): (
        "a key of a batch has one dtype. Normalised fields are float32, so give every sampler one normalizer that "
        "covers these fields"
    ),
    ("Mix", "different types"): (
        "a key of a batch has one dtype. Leave it out or, to make whole numbers in metadata floats, give the key a "
        "default that is a float"
    ),
    ("Mix", "samplers that normalise different fields"): (
        "raw and normalised rows would share a batch. Give every sampler the same normalizer"
    ),
    ("Mix", "normalize=True on different stores"): (
        "each store would scale its rows in its own way, as it would with a list of fields. For one scale, leave "
        "normalize= out and set mix.normalizer = rs.Normalizer(mix.stats()), with fields= if you had a list. For a "
        "scale for each store, give each sampler a Normalizer of its own stats()"
    ),
    ("Mix", "unlike scales of one store"): (
        "its samplers differ in their derived keys or their train part, so each would scale its rows in its own way. "
        "Give the others normalize=first.normalizer"
    ),
    ("Mix", "unlike statistics of one store"): (
        "its samplers differ in derive= or in their train part, and a store counts once. Use one sampler's stats()"
    ),
    ("Mix", "pooled statistics of overlapping concats"): (
        "a store that is in two of them would count twice. Use stored_stats() of one rs.concat of all the stores"
    ),
    ("resize", "statistics for each pixel"): (
        "they describe another size. Leave the field out of normalize=, or give it a value for each channel with "
        "rs.Normalizer.from_values"
    ),
    ("Steps", "hindsight"): "relabelling needs an unbroken run of steps. Use goals=, or Transitions or Windows",
    ("Sequences", "hindsight"): _MANY_EPISODES,
    ("Sequences", "goals"): _MANY_EPISODES,
    ("hindsight", "frameskip"): _CONTIGUOUS + "leave frameskip at 1",
    ("hindsight", "pad"): _CONTIGUOUS + "leave pad at (0, 0)",
    ("hindsight", "positions in fields"): _CONTIGUOUS + "give fields as a list of names",
}


def refusal(feature: str, other: str, detail: str = "", advice: str = "") -> InvalidValueError:
    return InvalidValueError(f"{feature} does not work with {other}{detail}: {REFUSED[feature, other]}.{advice}")
