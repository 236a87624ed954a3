"""Reducers are equal when they compile the same program, however they were copied or stored."""

import dataclasses
import pickle

import numpy as np
import pytest

from gradreduce import DistributedGradReducer as Reducer

# `Reducer()` as commit 8eb8abd pickled it.
RELEASED_PICKLE = (
    b"ccopy_reg\n_reconstructor\np0\n(cgradreduce.reducer._reducer\nDistributedGradReducer\n"
    b"c__builtin__\nobject\np1\nNtR(dVaxis_name\nVdata\nsVmean\nI01\nsVdegree\nN"
    b"sVallreduce_filter\nNsVps_parameters\nNsVcompression\ng0\n(cgradreduce.compression._half\n"
    b"Uncompressed\ng1\nNtRsVbucket_bytes\ng0\n(cgradreduce.exchange._buckets\n_PlatformDefault\n"
    b"c__builtin__\nlong\nI262144\ntRsVaccumulation_steps\nI1\nsVsparse_as_dense\nI00\n"
    b"sVwarmup_steps\nI0\nsVcompress_over\nNsb."
)


@pytest.mark.parametrize("options", [{}, {"bucket_bytes": 262144}])
def test_a_pickled_reducer_equals_a_new_one(options):
    loaded = pickle.loads(pickle.dumps(Reducer(**options)))
    assert loaded == Reducer(**options) and hash(loaded) == hash(Reducer(**options))


def test_reducers_that_compile_different_programs_are_not_equal():
    default, given = Reducer(), Reducer(bucket_bytes=262144)
    assert default != given and repr(default) != repr(given)
    assert default == dataclasses.replace(default) == pickle.loads(pickle.dumps(default))
    assert given == dataclasses.replace(default, bucket_bytes=262144)


def test_a_reducer_that_an_earlier_release_pickled_equals_a_new_one():
    assert pickle.loads(RELEASED_PICKLE) == Reducer()


def test_a_reducer_can_be_rebuilt_from_its_attributes():
    assert Reducer(**vars(Reducer(mean=False))) == Reducer(mean=False)


def test_a_subclass_that_inherits_equality_does_not_compare_its_own_fields():
    @dataclasses.dataclass(frozen=True, eq=False)
    class Scaled(Reducer):
        scales: object = None

    assert Scaled(scales=np.ones(2)) == Scaled(scales=np.zeros(2))
    assert Scaled(mean=False) != Scaled() != Reducer()
