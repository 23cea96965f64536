import pytest
import torch
import torch.nn.functional as F

from ds_train.nn.layers import RMSNorm


@pytest.mark.parametrize("shape", [(7, 24), (5, 3, 24), (0, 24)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_it_is_pytorchs_norm(shape, dtype, tolerance):
    torch.manual_seed(0)
    norm = RMSNorm(24, 1e-5, dtype=dtype)
    torch.nn.init.normal_(norm.weight)
    x, direction = torch.randn(2, *shape, dtype=dtype)
    x[:1] = 0
    x.requires_grad_()

    def results(output):
        return output, torch.autograd.grad(output, (x, norm.weight), direction)

    expected = results(F.rms_norm(x.double(), (24,), norm.weight.double(), 1e-5).to(dtype))
    torch.testing.assert_close(results(norm(x)), expected, rtol=tolerance, atol=tolerance)
