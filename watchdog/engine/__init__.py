"""What SGLang and vLLM offer: endpoints, process titles, stack sites, log lines, flags."""
