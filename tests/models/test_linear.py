import pytest
import torch

from htrkit.models.linear import Linear, TiedEmbedding


@pytest.mark.parametrize("module_type", [Linear, TiedEmbedding])
def test_compute_weight_is_used_under_autocast_and_is_not_stored(module_type):
    module, inputs = module_type(4, 4), torch.eye(4)
    project = module if module_type is Linear else module.compute_logits
    tensor_names = list(module.state_dict())
    module.compute_weight = torch.full((4, 4), 3, dtype=torch.bfloat16)
    assert list(module.state_dict()) == tensor_names
    assert torch.equal(project(inputs), module.weight.T)

    with torch.autocast("cpu", torch.bfloat16):
        outputs = project(inputs)
    assert torch.equal(outputs, module.compute_weight)
    outputs.sum().backward()
    assert torch.equal(module.weight.grad, torch.ones(4, 4))

    module.compute_weight = None
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(project(inputs), module.weight.T.bfloat16())
