"""The `dbcem` command. It imports JAX only after it has validated its input."""
