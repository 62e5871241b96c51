"""Two writers, a reader and an unreliable disk, against a list of episodes."""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import replaystore as rs
from replaystore.errors import StaleSnapshotError
from replaystore.transfer.rescue import rescue
from tests.edits import Model, check_transitions, contents_of
from tests.storage.durability.disk_model import Disk, Killed, write_tree
from tests.storage.durability.episodes import (
    ENCODED_OPTIONS,
    OPTIONS,
    check_batch,
    check_with_zarr,
    contents,
    encoded_episode,
    episode,
    transitions,
)

who = st.integers(0, 1)
lengths = st.lists(st.integers(1, 9), min_size=1, max_size=3)


class Life(RuleBasedStateMachine):
    def __init__(self, folder, options, episode):
        super().__init__()
        self.options, self.episode = options, episode
        self.folder, self.path, self.stack = folder, folder / "store", ExitStack()
        self.added, self.deleted, self.tags = [], set(), 0  # added[id] is (tag, steps)

    @initialize(ring=st.sampled_from([{}, {}, {"keep_episodes": 3}, {"keep_steps": 15}]))
    def create(self, ring):
        self.ring = ring
        rs.create(self.path, **self.options, **ring)
        self.boot()

    def boot(self):
        self.disk = self.stack.enter_context(Disk(self.path).attached())
        self.writers = [rs.append(self.path), rs.append(self.path)]
        self.sampler, self.versions = None, {}

    def teardown(self):
        self.stack.close()
        if self.path.exists():
            check_with_zarr(self.path, self.held(self.added, self.deleted))
            assert rs.verify(self.path).damaged_files == {}
            shutil.rmtree(self.path)

    def held(self, added, deleted):
        ids = list(range(len(added)))[-self.ring.get("keep_episodes", len(added)) :]
        while len(ids) > 1 and sum(added[i][1] for i in ids) > self.ring.get("keep_steps", 1e9):
            ids.pop(0)
        return {i: added[i][0] for i in ids if i not in deleted}

    def new(self, steps):
        self.tags += len(steps)
        return list(enumerate(steps, self.tags - len(steps)))

    @rule(k=who, steps=lengths)
    def append(self, k, steps):
        new = self.new(steps)
        ids = self.writers[k].add_episodes(self.episode(*item) for item in new)
        assert ids == list(range(len(self.added), len(self.added) + len(new)))
        self.added += new

    @precondition(lambda self: self.held(self.added, self.deleted))
    @rule(k=who, data=st.data())
    def delete(self, k, data):
        doomed = data.draw(st.sampled_from(list(self.held(self.added, self.deleted))))
        self.writers[k].delete(doomed)
        self.deleted.add(doomed)

    @rule(
        k=who,
        steps=lengths,
        how=st.sampled_from(["kill", "error", "full"]),
        after=st.sampled_from(range(36)),
        power_cut=st.none() | st.integers(0, 99),
    )
    def crash(self, k, steps, how, after, power_cut):
        """The other writer goes on without having recovered, unless the power fails too."""
        new, returned = self.new(steps), False
        self.disk.fail(how, after * (2 if self.episode is encoded_episode else 1))  # twice the arrays
        try:
            self.writers[k].add_episodes(self.episode(*item) for item in new)
            returned = True
        except (Killed, OSError):
            pass
        self.disk.mend()
        if power_cut is not None:
            self.cut_power(power_cut)
        if returned or contents(self.path) != self.held(self.added, self.deleted):
            self.added += new
        if power_cut is None:
            other = self.writers[1 - k]
            if other is self.writers[k]:
                other = rs.append(self.path)
            self.writers = [other, other]
            if rs.open(self.path).version not in self.versions:  # seen by readers, but safe only once it is synced
                self.writers[k] = rs.append(self.path)

    @rule(seed=st.integers(0, 99))
    def cut_power(self, seed):
        image = self.disk.torn_image(self.disk.now, seed)
        self.stack.close()
        shutil.rmtree(self.path)
        write_tree(self.path, image)
        self.boot()

    @rule(k=who)
    def reopen(self, k):
        closed = self.writers[k]
        closed.close()
        self.writers = [rs.append(self.path) if writer is closed else writer for writer in self.writers]

    @precondition(lambda self: self.held(self.added, self.deleted))
    @rule()
    def refresh(self):
        if self.sampler is None:
            self.sampler = transitions(rs.open(self.path))
        self.sampler.refresh()
        self.seen = self.held(self.added, self.deleted)

    @precondition(lambda self: self.versions)
    @rule(data=st.data())
    def open_a_version(self, data):
        version = data.draw(st.sampled_from(sorted(self.versions)))
        try:
            assert contents(rs.open(self.path, version=version)) == self.versions[version]
        except StaleSnapshotError:
            assert 0 not in self.held(self.added, ())

    @invariant()
    def the_store_holds_the_list(self):
        data, held = rs.open(self.path), self.held(self.added, self.deleted)
        assert contents(data) == held == self.versions.setdefault(data.version, held)
        assert data.lengths.tolist() == [self.added[i][1] for i in held]

    @invariant()
    def the_sampler_keeps_its_snapshot(self):
        if self.sampler is not None:
            assert len(self.sampler) == sum(self.added[i][1] for i in self.seen)
            check_batch(self.sampler.take(range(len(self.sampler))), self.seen)
            check_batch(self.sampler.sample(8), self.seen)


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize(
    ("options", "make", "examples"),
    [(OPTIONS, episode, 12), (ENCODED_OPTIONS, encoded_episode, 5)],
    ids=["plain", "encoded"],
)
def test_a_store_is_a_list_of_episodes(options, make, examples, tmp_path, thorough):
    chosen = settings(max_examples=300 if thorough else examples, stateful_step_count=20)
    run_state_machine_as_test(lambda: Life(tmp_path, options, make), settings=chosen)


EXTRAS = {  # what a further field may be, by its compression
    "raw": lambda found: found["rewards"][:, None] * [1, 2],
    "zstd": lambda found: (found["rewards"] * 64).astype(np.int32),
    "text": lambda found: [f"r{reward}" for reward in found["rewards"]],
    "png": lambda found: found["observations"]["image"] // 2,
}
faults = st.none() | st.tuples(
    st.sampled_from(["kill", "error", "full"]), st.integers(0, 40), st.none() | st.integers(0, 99)
)
names = st.sampled_from(["a", "b", "c/d"])


class EditedLife(RuleBasedStateMachine):
    """Any edit may meet a fault, and the power may fail after that."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.path, self.stack = folder, folder / "store", ExitStack()
        self.extras = {}  # the compression of each further field

    @initialize(keep=st.sampled_from([None, 3]))
    def create(self, keep):
        self.model = Model(keep)
        rs.create(self.path, keep_episodes=keep, **OPTIONS)
        self.boot()
        for steps in (6, 3):
            self.append(0, steps, None)

    def boot(self):
        self.disk = self.stack.enter_context(Disk(self.path).attached())
        self.writers = [rs.append(self.path), rs.append(self.path)]
        self.sampler, self.versions = None, {}

    def teardown(self):
        self.stack.close()
        if self.path.exists():
            rs.append(self.path).close()
            assert not list(self.path.glob(".*"))
            assert rescue(self.path, self.folder / "copy").damaged_files == {}
            data, copy = rs.open(self.path), rs.open(self.folder / "copy")
            assert (contents_of(copy), copy.fingerprint) == (self.model.contents(), data.fingerprint)
            assert not len(data.split("train")) or data.stored_stats() == copy.split("train").stats()
            shutil.rmtree(self.path)
            shutil.rmtree(self.folder / "copy")

    def change(self, k, edit, fault):
        """Return whether it was made."""
        new = self.model.after(edit)
        if fault is None:
            edit(self.writers[k])
            self.model = new
            return True
        how, after, power_cut = fault
        self.disk.fail(how, after)
        try:
            edit(self.writers[k])
            self.model = new
        except (Killed, OSError):
            pass
        self.disk.mend()
        if power_cut is None:
            self.writers[k] = rs.append(self.path)
        else:
            image = self.disk.torn_image(self.disk.now, power_cut)
            self.stack.close()
            shutil.rmtree(self.path)
            write_tree(self.path, image)
            self.boot()
        if contents_of(rs.open(self.path)) != self.model.contents():
            self.model = new
        return self.model is new

    def some_id(self, data):
        return data.draw(st.sampled_from(list(self.model.rows)))

    @rule(k=who, steps=st.integers(1, 9), fault=faults)
    def append(self, k, steps, fault):
        new = episode(self.model.next_id, steps) | {"split": "train"}
        new |= {name: EXTRAS[compression](new) for name, compression in self.extras.items()}
        self.change(k, lambda writer: writer.add_episode(**new), fault)

    @precondition(lambda self: len(self.model.rows) > 1)
    @rule(k=who, data=st.data())
    def delete(self, k, data):
        doomed = self.some_id(data)
        self.change(k, lambda writer: writer.delete(doomed), None)

    @rule(
        k=who,
        data=st.data(),
        note=st.none() | st.text(max_size=20),
        split=st.sampled_from(["train", "x"]),
        fault=faults,
    )
    def update(self, k, data, note, split, fault):
        ids, ended = [self.some_id(data), self.some_id(data)], data.draw(st.none() | st.booleans())
        self.change(
            k,
            lambda writer: writer.update(ids, None if note is None else {"note": note}, split=split, terminated=ended),
            fault,
        )

    @rule(k=who, data=st.data(), fault=faults)
    def trim(self, k, data, fault):
        chosen = self.some_id(data)
        stop = data.draw(st.integers(1, len(self.model.rows[chosen]["rewards"])))
        start = data.draw(st.integers(0, stop - 1))
        self.change(k, lambda writer: writer.trim(chosen, start, stop), fault)

    @rule(k=who, name=names, other=names, compression=st.sampled_from(list(EXTRAS)), fault=faults)
    def edit_a_field(self, k, name, other, compression, fault):
        if name not in self.extras:
            if self.change(k, lambda w: w.add_field(name, EXTRAS[compression], compression=compression), fault):
                self.extras[name] = compression
        elif other in self.extras:
            if self.change(k, lambda writer: writer.drop_field(name), fault):
                del self.extras[name]
        elif self.change(k, lambda writer: writer.rename_field(name, other), fault):
            self.extras[other] = self.extras.pop(name)

    @rule(k=who)
    def reopen(self, k):
        self.writers[k].close()
        self.writers[k] = rs.append(self.path)

    @rule()
    def refresh(self):
        if self.sampler is None:
            self.sampler = rs.Transitions(rs.open(self.path), fields=["observations", "rewards"])
        self.sampler.refresh()
        self.seen = self.model

    @rule(data=st.data())
    def open_a_version(self, data):
        version = data.draw(st.sampled_from(sorted(self.versions)))
        try:
            assert contents_of(rs.open(self.path, version=version)) == self.versions[version]
        except StaleSnapshotError:
            assert self.model.next_id > self.model.keep_episodes

    @invariant()
    def the_store_holds_the_model(self):
        data, held = self.writers[0].dataset(), self.model.contents()
        assert contents_of(data) == held == self.versions.setdefault(data.version, held)
        if self.sampler is not None:
            check_transitions(self.sampler, self.seen)


@pytest.mark.usefixtures("small_shards")
def test_an_edited_store_is_a_dict_of_episodes(tmp_path, thorough):
    chosen = settings(max_examples=300 if thorough else 4, stateful_step_count=20)
    run_state_machine_as_test(lambda: EditedLife(tmp_path), settings=chosen)
