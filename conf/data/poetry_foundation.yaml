# Documents: poems of the Poetry Foundation, under their titles.
path: suayptalha/Poetry-Foundation-Poems
files: [PoetryFoundationData.csv]
template: "{Title}\n\n\n{Poem}\n\n\n\n\n\n"
document_end: newline
