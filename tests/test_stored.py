"""What version 0.1.0 stored still opens. The file was written by that version: never remake it."""

from pathlib import Path

import pytest
import torch

import fracconv


@pytest.fixture
def stored():
    return torch.load(Path(__file__).parent / "stored" / "network-0.1.0.pt", weights_only=False)


def test_a_pickled_network_gives_its_old_output_and_trains_on(stored):
    network = stored["network"]
    output = network(stored["input"])
    torch.testing.assert_close(output, stored["output"])
    output.sum().backward()
    assert network[0].field.grad.all()
    assert network.state_dict().keys() == stored["state"].keys()
    assert network.half()[0].field.dtype == torch.float32
    assert network.report.converted == ["4"]
    assert (network.schedule.m, network.schedule.step(0.3)) == (12, 14)


def test_its_state_dict_and_its_folded_one_load(stored):
    network = stored["network"]
    for parameter in network.parameters():
        parameter.data = parameter.data + 0.25
    network.load_state_dict(stored["state"])
    torch.testing.assert_close(network(stored["input"]), stored["output"])
    result = fracconv.fold(network, single=True).load_state_dict(stored["folded_state"], False)
    assert not result.unexpected_keys
    assert {key.partition(".")[2] for key in result.missing_keys} == {"folded_from"}
    torch.testing.assert_close(network(stored["input"]), stored["output"])
