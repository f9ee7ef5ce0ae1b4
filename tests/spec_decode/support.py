"""What the tests of drafts share."""

OFF = {"CPU_BACKEND_SPECULATION": "0"}


def counts(llm):
    """The drafted and the accepted tokens, from vLLM's metrics."""
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    return [metrics[f"vllm:spec_decode_num_{kind}_tokens"].value for kind in ("draft", "accepted")]


def drafter_of(llm):
    return llm.collective_rpc("drafter_report")[0]["name"]
