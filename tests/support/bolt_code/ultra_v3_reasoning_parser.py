"""A stand-in for the parser that Bolt ships, which builds on vLLM's DeepSeek-R1 parser."""

from vllm.reasoning import ReasoningParserManager


@ReasoningParserManager.register_module("ultra_v3")
class SourceParser(ReasoningParserManager.get_reasoning_parser("deepseek_r1")):
    pass
