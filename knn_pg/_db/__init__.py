"""Operations as generators, the drivers that run them, and plain facts about tables."""
