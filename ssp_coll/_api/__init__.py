"""The public classes and functions. They check arguments, and hand over to the layers below."""
