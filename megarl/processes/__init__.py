"""Starting processes that end with their parent, and giving them ports and logs."""
