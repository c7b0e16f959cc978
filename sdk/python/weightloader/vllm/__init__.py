"""The plugin behind `vllm serve MODEL --load-format weightloader`."""


def register() -> None:
    """vLLM calls this in each of its processes, through the entry point."""
    from vllm.model_executor.model_loader import register_model_loader

    from ._loader import WeightLoader

    register_model_loader("weightloader")(WeightLoader)
