"""Two workflows that differ only in their imports, which the sandbox repeats for every run."""
