"""The methods of Jemelen et al., "Beyond Accuracy", with their errata corrected."""
