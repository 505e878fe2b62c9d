"""Ragged operations against the same done one segment at a time."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from ehr_models.errors import InputError
from ehr_models.mplite.backbones.attention import HEADS, TransformerLayer, attend
from ehr_models.mplite.settings import check_settings
from ehr_models.nn.segments import Segments
from tests.ehr_models.mplite.backbones import toy

LENGTHS = st.lists(st.integers(0, 5), min_size=1, max_size=6).filter(sum)


def ragged(lengths, width, filled=False):
    torch.manual_seed(0)
    counts = torch.tensor(lengths)
    segments = Segments(F.pad(counts.cumsum(0), (1, 0)), torch.repeat_interleave(counts), max(lengths) + 1, filled)
    return segments, torch.randn(sum(lengths), width)


@given(LENGTHS)
def test_reductions(lengths):
    segments, rows = ragged(lengths, 2)
    rows *= 100  # exp would overflow
    parts = rows.split(lengths)
    assert_close(segments.softmax(rows), torch.cat([part.softmax(0) for part in parts]))
    assert_close(segments.pool(rows, rows), torch.stack([(part.softmax(0) * part).sum(0) for part in parts]))
    assert_close(segments.mean(rows), torch.stack([part.mean(0).nan_to_num() for part in parts]))
    assert_close(
        segments.max(rows), torch.stack([F.pad(part, (0, 0, 0, 1), value=-torch.inf).amax(0) for part in parts])
    )


@given(LENGTHS, st.booleans())
def test_rearrangements(lengths, filled):
    def pieces(segments, rows):
        assert torch.equal(segments.owners, torch.repeat_interleave(segments.lengths))
        return list(rows.split(segments.lengths.tolist()))

    segments, rows = ragged(lengths, 2, filled)
    parts, leaders = rows.split(lengths), torch.randn(len(lengths), 2)
    expected = [torch.cat([leader[None], part]) for leader, part in zip(leaders, parts, strict=True)]
    assert_close(pieces(*segments.lead(leaders, rows)), expected)
    real = len(lengths) - filled
    assert_close(pieces(*segments.tail(2, rows))[:real], [part[-2:] for part in parts[:real]])
    assert_close(pieces(*segments.take(torch.tensor([len(lengths) - 1, 0]), rows)), [parts[-1], parts[0]])


@given(LENGTHS, st.booleans(), st.sampled_from([1, 2]))
def test_attention_stays_within_segments(lengths, filled, heads):
    segments, rows = ragged(lengths, 3 * 4, filled)
    queries, keys, values = rows.unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
    apart = segments.owners[:, None] != segments.owners
    weights = (queries @ keys.mT / (4 / heads) ** 0.5).masked_fill(apart, -torch.inf).softmax(2)
    assert_close(attend(rows, segments, heads), (weights @ values).transpose(0, 1).flatten(1))


@pytest.mark.parametrize("norm_first", [True, False])
def test_the_transformer_layer_is_pytorchs(norm_first):
    segments, rows = ragged(lengths := [3, 1, 4, 3], 8)
    ours = TransformerLayer(8, 12, nn.ReLU(), 0, norm_first=norm_first)
    plain = nn.TransformerEncoderLayer(8, HEADS, 12, 0, norm_first=norm_first)
    for name, layer in {
        "self_attn.in_proj_": ours.projection,
        "self_attn.out_proj.": ours.output,
        "linear1.": ours.feed_forward[0],
        "linear2.": ours.feed_forward[2],
    }.items():
        plain.load_state_dict({f"{name}weight": layer.weight.T, f"{name}bias": layer.bias}, strict=False)
    expected = torch.cat([plain(part) for part in rows.split(lengths)])
    assert_close(ours(rows, segments), expected)
    assert_close(ours(rows, segments, first_only=True), segments.first(expected))


@pytest.mark.parametrize("backbone", ["gbert", "hitanet"])
def test_a_size_is_rounded_up_to_suit_the_heads(backbone):
    assert toy.output(toy.backbone_of(backbone, backbone_size=9), [[1, 2]]).shape == (1, 12)


@pytest.mark.parametrize(
    ("backbone", "key", "value"),
    [("dipole", "attention", "dot"), ("retain", "backbone_dropout", 1.0), ("timeline", "embedding_size", 0)],
)
def test_a_backbones_own_settings_are_checked(backbone, key, value):
    check_settings(toy.published(backbone))
    with pytest.raises(InputError, match=key):
        check_settings(toy.published(backbone) | {key: value})
