"""vLLM plugins that exports carry. They need vLLM, so fp4mix copies them and never imports them."""
