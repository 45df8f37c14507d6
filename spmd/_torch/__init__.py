"""Every private torch API that spmd uses, so that a torch upgrade is checked in one place."""
