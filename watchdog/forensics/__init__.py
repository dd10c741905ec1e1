"""Finding the cause: report, replay, compare and doctor."""
