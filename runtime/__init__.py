"""The algorithm library, inference drivers, learners and data readers."""
