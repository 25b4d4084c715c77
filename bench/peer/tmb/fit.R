# usage: Rscript fit.R MODEL FOLDER FRAMEWORK CONSTANT SIDE START...
#
# Fits the counts in FOLDER/counts, row-major doubles with NaN for missing cells. Prints the seconds
# for the fit and for sdreport, the objective at the start and at the end, and then the estimates
# and their standard errors. Compiling MODEL, which is kept in FOLDER, is not timed.
suppressMessages({
  library(Matrix)
  library(TMB)
})
arguments <- commandArgs(trailingOnly = TRUE)
framework <- arguments[3]
constant <- arguments[4]
side <- as.integer(arguments[5])
start <- as.numeric(arguments[-(1:5)])
name <- paste0("counts_", framework)
source <- paste0(name, ".cpp")
model <- readLines(arguments[1])
setwd(arguments[2])
if (!file.exists(dynlib(name)) || !identical(readLines(source), model)) {
  writeLines(model, source)
  compile(source, "-O3 -march=native", framework = framework, safebounds = FALSE)
}
dyn.load(dynlib(name))

counts <- readBin("counts", "double", side^2)
path <- bandSparse(side, k = 1, diagonals = list(rep(-1, side - 1)), symmetric = TRUE)
path <- path - Diagonal(x = rowSums(path))
laplacian <- kronecker(path, Diagonal(side)) + kronecker(Diagonal(side), path)
general <- function(matrix) as(as(matrix, "generalMatrix"), "TsparseMatrix")
data <- list(
  y = counts[!is.nan(counts)], seen = which(!is.nan(counts)) - 1L,
  identity = general(.sparseDiagonal(side^2)), laplacian = general(laplacian),
  laplacian_squared = general(laplacian %*% laplacian), constant = constant, with_data = 1L
)

fit_seconds <- system.time({
  marginal <- MakeADFun(data, list(theta = start, u = rep(0, side^2)),
    random = "u", DLL = name, silent = TRUE
  )
  if (constant == "normalize") marginal <- normalize(marginal, flag = "with_data")
  first <- marginal$fn(start)
  found <- nlminb(start, marginal$fn, marginal$gr)
})[["elapsed"]]
report_seconds <- system.time(report <- sdreport(marginal))[["elapsed"]]
cat("\nresult", sprintf("%.17g", c(
  fit_seconds, report_seconds, first, found$objective, found$par, sqrt(diag(report$cov.fixed))
)), "\n")
