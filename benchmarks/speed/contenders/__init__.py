"""The programs that are measured. The peers' programs run in an environment without fedort."""
