# Documents: DeepMath-103K's questions, each with its final answer.
path: zwhe99/DeepMath-103K
files: [data/train-*.parquet]
template: "Question:\n{question}\n\nAnswer:\n{final_answer}"
document_end: newline
