"""A sidecar for SGLang that catches silent hangs and leaked tool-call markup."""
