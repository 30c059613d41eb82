"""The programs that are measured. Those of the peers run in an environment without fedort."""
