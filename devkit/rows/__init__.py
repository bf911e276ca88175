"""Operations on whole rows, which take an epilog and can end in MX."""
