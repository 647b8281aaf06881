import logging

import pytest
import torch

from anyshard import ShardedModel, ShardingError
from parity import Net, assert_close, pair, seeded, train_both
from ranks import on_ranks, rank
from state.test_subclasses import Listed, net


@pytest.mark.core
@on_ranks(3)
def test_it_yields_the_state_dict_in_any_size_of_bucket(backend, kind):
    model, plain = pair(backend=backend, parameters=kind)
    train_both(model, plain)
    expected = dict(plain.named_parameters()) | dict(plain.named_buffers())
    for bucket in 1, "2KiB", "512MiB":
        streamed = dict(model.stream_weights(bucket=bucket))  # each outlives the later gathers
        assert all(type(each) is torch.Tensor for each in streamed.values())
        assert_close(streamed, {name: each.detach() for name, each in expected.items() if name in plain.state_dict()})
    narrow = dict(model.stream_weights("bf16"))
    assert_close(
        narrow, {name: each.bfloat16() if each.is_floating_point() else each for name, each in streamed.items()}, 0
    )
    for each in streamed.values():
        each.zero_()
    train_both(model, plain)


@on_ranks(2)
def test_one_bucket_is_one_collective_and_packed_weights_are_not_cast(caplog):
    model = ShardedModel(net(torch.float32))
    with caplog.at_level(logging.DEBUG, "anyshard"):
        streamed = dict(model.stream_weights("bf16"))
    assert caplog.text.count("all-gather") == 1 and "broadcast" not in caplog.text
    assert torch.equal(streamed["1.weight"].view(torch.int8), net(torch.float32)[1].weight.view(torch.int8))
    assert torch.equal(
        dict(ShardedModel(net(Listed)).stream_weights())["1.weight"].values, net(Listed)[1].weight.values
    )


@on_ranks(2)
def test_a_rank_that_leaves_its_loop_is_an_error_on_all(tmp_path):
    model = ShardedModel(seeded(Net))
    with pytest.raises(ShardingError, match="stream_weights"):
        for _ in model.stream_weights(bucket=1):
            if rank() == 1:
                break
        model.save(tmp_path / "after")
