"""Each env has a separate copy of PyTorch's CPU generator."""

from support import run_script


def test_torch_generator_is_per_env_when_the_constructor_imports_torch(tmp_path):
    code = """
        import envfactory, toys
        class TorchEnv(toys.Counter):
            def __init__(self):
                import torch
                super().__init__()
                self.weight = torch.rand(1).item()
            def draw_value(self):
                import torch
                return self.weight, torch.rand(1).item()
        results = []
        for _ in range(2):  # Only the first iteration imports PyTorch.
            with envfactory.vectorized(TorchEnv, 0, 2, backend="inline") as envs:
                envs.reset()
                states = envs.get_state()
                results.append(envs.call("draw_value"))
                envs.set_state(states)
                assert envs.call("draw_value") == results[-1]
        print(results[0] == results[1], len({*results[0][0], *results[0][1]}))
    """
    assert run_script(tmp_path, code) == "True 4\n"
