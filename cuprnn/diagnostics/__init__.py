"""What `cuprnn check`, `demo` and `bench` do. Internal: the command and its JSON are the interface."""

__all__: list[str] = []
