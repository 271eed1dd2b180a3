"""What `qkit serve` and `qkit chat` run on. Only `app`, `answers`, `prompts` and `requests` need the serve extra."""
