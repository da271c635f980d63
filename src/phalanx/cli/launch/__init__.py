"""The launcher: starts a node's ranks on torch's elastic agent, restarts them, and reports their failures."""
