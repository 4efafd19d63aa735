# Writes panel.csv and r_fits.json: Rscript r_fits.R, in this directory.
suppressMessages(library(glmmTMB))
set.seed(5)
d <- expand.grid(t = 1:12, g = 1:25)
d$x <- round(rnorm(nrow(d)), 3)
d$f <- sample(c("a", "b", "c"), nrow(d), TRUE)
d$h <- sample(10, nrow(d), TRUE)
d$e <- round(runif(nrow(d), 2, 8), 2)
series <- c(replicate(25, arima.sim(list(ar = 0.6), 12, sd = 0.25)))
u <- matrix(rnorm(100), 25) %*% chol(0.05 * (diag(4) + 0.5))
eta <- 0.5 + 0.2 * d$x + u[d$g, 1] + u[d$g, 2] * d$x + u[d$g, 3] * (d$f == "b") + u[d$g, 4] * (d$f == "c")
d$y <- rpois(nrow(d), d$e * exp(eta + series + rnorm(10, 0, 0.3)[d$h] + 0.3 * sin(d$t / 2)))
d <- d[runif(nrow(d)) < 0.85 & d$t != 7, ]
write.csv(d, "panel.csv", row.names = FALSE, quote = FALSE)
# A row without information keeps the missing time among the levels.
d <- rbind(d, transform(d[1, ], t = 7, y = 0, e = 1e-14))
d$time <- factor(d$t, 1:12)
d$all <- 1

fit_case <- function(ours, theirs = ours, family = "poisson") {
  families <- list(poisson = poisson, negbin = nbinom2, negbin1 = nbinom1)
  fit <- glmmTMB(as.formula(paste("y ~ x + offset(log(e)) +", theirs)), d, families[[family]])
  blocks <- VarCorr(fit)$cond
  is_series <- sapply(blocks, nrow) == 12
  sds <- Map(function(b, s) attr(b, "stddev")[if (s) 1 else TRUE], blocks, is_series)
  list(terms = ours, family = family, coef = unname(fixef(fit)$cond), se = unname(sqrt(diag(vcov(fit)$cond))),
       loglik = as.numeric(logLik(fit)), sds = I(unname(unlist(sds))),
       correlations = I(unname(unlist(Map(function(b, s) {
         r <- attr(b, "correlation")
         if (s) r[1, 2] else if (all(r[upper.tri(r)] == 0)) numeric() else r[upper.tri(r)]
       }, blocks, is_series)))))
}

cases <- list(
  fit_case("(1 + x | g)"),
  fit_case("(0 + x | g)"),
  fit_case("(1 + x || g)", "diag(1 + x | g)"),
  fit_case("(1 + f | g)"),
  fit_case("(1 + x | g) + (1 | h)", family = "negbin"),
  fit_case("(1 + x | g)", family = "negbin1"),
  fit_case("ar1(t | g)", "ar1(time + 0 | g)"),
  fit_case("ar1(t)", "ar1(time + 0 | all)", "negbin"),
  fit_case("ar1(t | g) + (0 + x | g) + (1 | h)", "ar1(time + 0 | g) + (0 + x | g) + (1 | h)")
)
jsonlite::write_json(cases, "r_fits.json", digits = 8, auto_unbox = TRUE)
